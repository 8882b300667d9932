#!/usr/bin/env bash
# Runs an experiment and writes its report: bash run_all.sh [PROFILE | FILE.py] [--list]
# The default profile, short, writes the paper's tables and figures from one seed. The profile grid
# regenerates those in results/grid, after a fuller search. All are in tools/profiles/.
# --help names the variables OUT, DATA, CIFAR, SEEDS and JOBS, and docs/experiments.md has the rest.
exec "${PYTHON:-python3}" "$(dirname "$0")/tools/experiment.py" "$@"
