#!/bin/bash
# A SLURM cluster of one node, with its state in the directory $1. Start it as root, under `unshare --net`.
set -e
cd "$1"
ip link set lo up
ip addr add 127.0.0.2/8 dev lo # SLURM resolves no name on a host whose only address is 127.0.0.1

(umask 077 && head -c 128 /dev/urandom >munge.key)
cat >slurm.conf <<CONF
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$PWD/munge.socket
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0
SlurmdParameters=config_overrides
StateSaveLocation=$PWD/state
SlurmdSpoolDir=$PWD/spool
SlurmctldPidFile=$PWD/slurmctld.pid
SlurmdPidFile=$PWD/slurmd.pid
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=8 RealMemory=16000
PartitionName=main Nodes=ALL Default=YES State=UP
CONF

munged --foreground --force --key-file=munge.key --socket="$PWD/munge.socket" --pid-file=munge.pid --seed-file=munge.seed &
until [[ -S munge.socket ]]; do sleep 0.1; done
slurmctld -D &
slurmd -D &
wait -n
