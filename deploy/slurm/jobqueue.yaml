# Copy to ~/.config/dask/jobqueue.yaml. Options of `eadrm fit` take precedence.
# For PBS, SGE or LSF, name the section pbs, sge or lsf.
jobqueue:
  slurm:
    name: eadrm-worker
    # Small jobs start sooner, and each is one process whose threads share one GIL.
    cores: 4
    memory: 4GiB
    walltime: "01:00:00"
    queue: null
    account: null
    interface: null # such as ib0, where nodes cannot reach the driver's default address
    job-script-prologue: [] # such as ["module load python"]
    log-directory: eadrm-logs
    shared-temp-directory: "~" # holds a run's TLS keys; every node must see it
