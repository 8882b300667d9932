#!/usr/bin/env bash
# Runs an experiment and writes its report: bash run_all.sh [PROFILE | FILE.py] [FLAGS]
# With no name it compares all methods on CIFAR-10 from their best settings, and with --search it
# repeats the search first. The profiles are in tools/profiles/, and --help has the rest.
exec "${PYTHON:-python3}" "$(dirname "$0")/tools/experiment.py" "$@"
