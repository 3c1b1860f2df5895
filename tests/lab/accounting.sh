#!/bin/sh
# Runs in the first guest, before slurmctld: starts MariaDB and slurmdbd, and gives alice an account with no limits.
set -eu

systemctl start mariadb
# After it has created the database itself, slurmdbd fails with the client library of MariaDB 11.8.9.
mariadb -e "CREATE DATABASE slurm_acct_db; CREATE USER slurm@localhost IDENTIFIED BY 'lab';
  GRANT ALL ON slurm_acct_db.* TO slurm@localhost"
printf '%s\n' DbdHost=n1 SlurmUser=slurm StorageType=accounting_storage/mysql StorageUser=slurm StoragePass=lab \
  LogFile=/var/log/slurm/slurmdbd.log | install -o slurm -m 600 /dev/stdin /etc/slurm/slurmdbd.conf

# Its first start now and then fails in MariaDB's client, so it is started until it listens.
until ss -Hltn sport = :6819 | grep -q .; do
  systemctl start slurmdbd
  sleep 0.5
done

sacctmgr -Q -i add cluster lab
sacctmgr -Q -i add account free
sacctmgr -Q -i add user alice account=free
