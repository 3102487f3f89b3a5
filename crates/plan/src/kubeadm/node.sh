#!/bin/sh
# Run this as root on each machine that has joined, once the control plane runs. Its pods keep running.
set -eu
sed -i 's|^\( *server:\).*|\1 @SERVER@|' /etc/kubernetes/kubelet.conf
# Nobody approves requests for serving certificates any more, so the kubelet signs its own, as kubeadm's do.
sed -i 's|^serverTLSBootstrap:.*|serverTLSBootstrap: false|' /var/lib/kubelet/config.yaml
systemctl restart kubelet
