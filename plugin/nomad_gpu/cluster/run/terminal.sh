# Runs on the node for --pty under raw_exec, as `sh -c SCRIPT nomad-gpu [COMMAND...]`, with comments
# removed. With no command it is the task, which only sleeps. With one, it is on the terminal.
#
# On cgroup v1, Nomad starts a terminal's command outside the task's cgroup. Its processes would
# outlive the task, on a GPU that is given to another. So they carry a variable to be found by.
_mark=NOMAD_GPU_TERMINAL=$NOMAD_ALLOC_ID

kill_marked() {
  while _files=$(grep -lsxzF "$_mark" /proc/[0-9]*/environ); [ -n "$_files" ]; do
    for _file in $_files; do
      _file=${_file#/proc/}
      kill -s KILL "${_file%/environ}" 2>/dev/null
    done
    sleep 0.1
  done
}

if [ $# = 0 ]; then
  trap 'kill_marked; kill $!; exit 0' INT
  sleep 2147483647 &
  wait
else
  # The terminal sends these to the command as well. This shell only outlives it.
  trap : INT QUIT TERM
  (export "$_mark" && exec "$@")
  _status=$?
  # Nomad reports the end only when no process has the terminal open.
  kill_marked
  exit $_status
fi
