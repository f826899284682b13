# Runs on the node, as `sh -c SCRIPT nomad-gpu MODE DIRECTORY COMMAND...`, with comments removed.
# MODE is "bare", "container" or "terminal". It must suit dash, bash and BusyBox, and any PATH.
# Its variables begin with "_", so that they overwrite none of the command's.
_mode=$1 _directory=$2
shift 2

# A container engine's log changes bytes that are not UTF-8, and Nomad stops reading it when the
# container ends, read to the end or not. Nomad's own pipes have neither fault, but only root may
# open them.
_logs=$NOMAD_ALLOC_DIR/logs
_pipe=$_logs/.$NOMAD_TASK_NAME
if [ "$_mode" = container ] && [ -p "$_pipe.stdout.fifo" ] && [ -w "$_pipe.stdout.fifo" ]; then
  exec >"$_pipe.stdout.fifo" 2>"$_pipe.stderr.fifo"
  _mode=bare
fi

refuse() {
  printf 'nomad-gpu: %s\n' "$1" >&2
  exit 125
}

# Nomad starts a task again after a reboot or a move, whatever its restart policy. The task's
# directory outlasts the one and follows the other.
_started=$NOMAD_TASK_DIR/started
[ ! -e "$_started" ] || refuse "the command has been started before, and is not run again"
true 2>/dev/null >"$_started"

if [ -n "$_directory" ]; then
  cd -- "$_directory" 2>/dev/null || refuse "cannot enter $_directory on the node; give --chdir"
fi
case $1 in
*/*) [ -f "$1" ] && { [ -x "$1" ] || refuse "$1 is not executable; run chmod +x on it"; } ;;
*) command -v -- "$1" >/dev/null ;;
esac || refuse "$1: no such command on the node"

if [ "$_mode" = terminal ]; then
  exec "$@"
elif [ -n "$TINI_KILL_PROCESS_GROUP" ] && [ $PPID = 1 ]; then
  # Docker's init sends each signal to the command and its children. This shell only outlives it.
  trap : HUP INT TERM USR1 USR2
  (exec "$@")
  _status=$?
elif /usr/bin/env --default-signal=INT /bin/sh -c : 2>/dev/null; then
  # Nomad signals only this process, but a terminal's Ctrl-C reaches the whole group. A shell has
  # its background commands ignore SIGINT, which only `env` can undo, from coreutils 8.31.
  trap '_again=1; trap "" INT; kill -s INT 0' INT
  for _name in HUP USR1 USR2; do trap "_again=1; kill -s $_name \$! 2>/dev/null" $_name; done
  # Many scripts end with `kill 0`, which reaches this shell too. If bash traps a signal just as
  # its child ends, it loses the child's status.
  trap '' TERM
  /usr/bin/env --default-signal=INT,QUIT,TERM /bin/sh -c 'exec "$@"' "$0" "$@" &
  # A trapped signal ends `wait` early, so wait again after each.
  _again=1
  while [ -n "$_again" ]; do
    _again=
    wait $! 2>/dev/null
    _status=$?
  done
else
  exec "$@"
fi

# Where the engine's log is in use after all, it holds back a last line that has no newline. End
# that with a mark, which logs.py removes and a terminal does not show. Then stay until Nomad has
# copied everything.
if [ "$_mode" = container ]; then
  for _stream in 1 2; do printf '\033_%s\033\\\n' "$NOMAD_ALLOC_ID" >&$_stream; done
  _seen=
  while _sizes=$(ls -ln "$_logs" 2>/dev/null) && [ "$_sizes" != "$_seen" ]; do
    _seen=$_sizes
    sleep 1
  done
fi
exit $_status
