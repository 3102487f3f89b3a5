#!/bin/sh
# Run this as root on each machine that has joined, once the control plane runs. Its pods keep running.
set -eu
# Otherwise, deleting its Host in Berth would erase this machine.
if systemctl cat berth-host >/dev/null 2>&1; then
  systemctl disable --now berth-host
  rm -rf /etc/systemd/system/berth-host.service /opt/berth/agents /var/lib/berth-host
fi
sed -i 's|^\( *server:\).*|\1 @SERVER@|' /etc/kubernetes/kubelet.conf
# Nobody approves requests for serving certificates any more, so the kubelet signs its own, as kubeadm's do.
sed -i 's|^serverTLSBootstrap:.*|serverTLSBootstrap: false|' /var/lib/kubelet/config.yaml
systemctl restart kubelet
