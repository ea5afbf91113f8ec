#!/bin/bash
# Runs the driver as a small job, which submits the workers' jobs. With eadrm on your PATH:
#   sbatch fit.sbatch screen.zarr --jobs 50
# After the wall time or a lost node, submit the same line again: the fit resumes.
#SBATCH --job-name=eadrm-fit
#SBATCH --cpus-per-task=1
#SBATCH --mem=2G
#SBATCH --time=04:00:00
#SBATCH --output=eadrm-fit-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue
# A minute before the wall time, the driver cancels its workers and unlocks the store.
#SBATCH --signal=B:TERM@60

exec eadrm fit --cluster slurm "$@"
