#!/bin/sh
# runc hands a container its cgroup only under cgroup v2. This does so under v1, where the owner of a directory may make
# groups in it, and the files with the container's own limits stay root's.
set -eu
runc "$@"
case " $* " in *" create "*) ;; *) exit ;; esac
while [ "$1" != --pid-file ]; do shift; done
process=/proc/$(cat "$2")
read -r _ owner _ <"$process/uid_map"
while IFS=: read -r _ controllers group; do
  directory=/sys/fs/cgroup/${controllers#name=}$group
  [ -z "$controllers" ] || chown "$owner" "$directory" "$directory/cgroup.procs" "$directory/tasks"
done <"$process/cgroup"
