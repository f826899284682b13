# Runs in a container, and reports what it can open. With no driver behind a device number, opening
# it fails with ENXIO if the cgroup allows it, and with EPERM if not.
check() {
  case $(head -c0 "$1" 2>&1) in
    *"No such device"*) echo "$2" ;;
    *"not permitted"*) ;;
    *) echo "unclear $1" ;;
  esac
}
for number in $PROBE; do
  mknod "/dev/probe-$number" c "${number%:*}" "${number#*:}"
  check "/dev/probe-$number" "opens $number"
done
for node in /dev/nvidia* /dev/nvidia-caps/*; do
  [ -c "$node" ] && check "$node" "node $node"
done
env | sed 's/^/env /'
echo end
