#!/bin/bash
# Runs a command beside a throwaway one-node Slurm cluster, then stops the cluster:
#   sudo scripts/one_node_slurm.sh pytest tests/studies/test_slurm.py
# Needs Debian's slurmctld, slurmd, slurm-client, munge and iproute2. All of it runs in a network
# namespace that has only a loopback device, so nothing can reach the daemons.
set -eu
if [ -z "${ISOCOST_TEST_SLURM:-}" ]; then
    ISOCOST_TEST_SLURM=1 exec unshare --net --uts "$0" "$@"
fi
ip link set lo up
# Without a second address, getaddrinfo takes the machine to have no IPv4.
ip address add 127.0.0.2/8 dev lo
hostname localhost
work=$(mktemp -d)
trap 'scancel --user="$(id -un)" || true; kill $(jobs -p); wait; rm -rf "$work"' EXIT

export SLURM_CONF=$work/slurm.conf
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthInfo=socket=$work/munge.socket,cred_expire=10
StateSaveLocation=$work
SlurmdSpoolDir=$work/spool
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8
PartitionName=test Nodes=ALL Default=YES State=UP
CONF
mungekey --create --keyfile="$work/munge.key"
munged --foreground --force --key-file="$work/munge.key" --socket="$work/munge.socket" \
    --pid-file="$work/munge.pid" --seed-file="$work/munge.seed" 2>"$work/log" &
sleep 1
slurmctld -D 2>>"$work/log" &
slurmd -D 2>>"$work/log" &
for _ in $(seq 30); do
    [ "$(sinfo --noheader --format=%t 2>/dev/null)" = idle ] && break
    sleep 1
done
[ "$(sinfo --noheader --format=%t)" = idle ] || { cat "$work/log"; exit 1; }
"$@"
