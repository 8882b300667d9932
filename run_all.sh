#!/usr/bin/env bash
# Runs an experiment and writes its report: bash run_all.sh [PROFILE | FILE.py] [FLAGS]
# With no name it regenerates the README's table from the committed winners, and with --search it
# repeats their search first. The profiles are in tools/profiles/, and --help has the rest.
exec "${PYTHON:-python3}" "$(dirname "$0")/tools/experiment.py" "$@"
