#!/usr/bin/env bash
# Test the recipe against a real one-node Slurm, which this starts on loopback and stops again.
# Arguments go to pytest.
#
# It needs root, and: apt-get install --no-install-recommends slurm-wlm munge
set -euo pipefail
cd "$(dirname "$0")/../.."
for program in munged slurmctld slurmd; do
  command -v $program >/dev/null || { echo "$program is missing; see the top of $0" >&2 && exit 1; }
done

state_dir=$(mktemp -d)
daemons=()
stop_daemons() {
  scancel --me 2>/dev/null || true
  ((${#daemons[@]} == 0)) || kill "${daemons[@]}" 2>/dev/null || true
  wait
  rm -rf "$state_dir"
}
export SLURM_CONF=$state_dir/slurm.conf
trap stop_daemons EXIT

cat >"$SLURM_CONF" <<CONF
ClusterName=fltop
SlurmctldHost=$(hostname -s)(127.0.0.1)
SlurmctldPort=16817
SlurmdPort=16818
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthInfo=socket=$state_dir/munge.socket,cred_expire=10
StateSaveLocation=$state_dir/state
SlurmdSpoolDir=$state_dir/spool
SlurmctldPidFile=$state_dir/slurmctld.pid
SlurmdPidFile=$state_dir/slurmd.pid
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
NodeName=$(hostname -s) NodeAddr=127.0.0.1 CPUs=2
PartitionName=normal Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
CONF

chmod 755 "$state_dir"
mungekey --create --keyfile "$state_dir/munge.key"
munged --foreground --force --key-file "$state_dir/munge.key" --socket "$state_dir/munge.socket" \
  --pid-file "$state_dir/munge.pid" --seed-file "$state_dir/munge.seed" 2>"$state_dir/munge.log" &
daemons+=($!)
sleep 1
slurmctld -D 2>"$state_dir/slurmctld.log" &
daemons+=($!)
slurmd -D 2>"$state_dir/slurmd.log" &
daemons+=($!)
until [[ $(sinfo --noheader --format=%T) == idle ]]; do
  ((SECONDS < 30)) || { tail "$state_dir"/*.log && exit 1; }
  sleep 1
done

${PYTEST:-tests/run.sh} tests/slurm "$@"
