#!/usr/bin/env bash
# In a guest: waits until no job is left, and shortens the two minutes that a requeued job waits.
# A job must first wait for one second: slurmd refuses a run that starts in the second in which the last one ended.
waiting() { squeue -hr -t PD -O 'JobArrayID:0 ,RestartCnt:0 ,Reason:0' | grep BeginTime; }
while squeue -h | grep -q .; do
  before=$(waiting)
  sleep 1
  for job in $(waiting | grep -Fx "$before" | cut -d ' ' -f 1); do
    scontrol update job="$job" StartTime=now || true
  done
done
