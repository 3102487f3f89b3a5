#!/bin/sh
# Run this as root on the machine that is to be the control plane. It can be run again.
set -eu
cd "$(dirname "$0")"
export KUBECONFIG=/etc/kubernetes/super-admin.conf

if ! cmp -s .berth-export @ETCD@.id; then
  if [ -e /etc/kubernetes/manifests/kube-apiserver.yaml ]; then
    echo "This machine runs another control plane." >&2
    exit 1
  fi
  # Left by `berth import`, on a machine that was the control plane before.
  if systemctl cat berth-forwarder >/dev/null 2>&1; then
    systemctl disable --now berth-forwarder
    rm -rf /etc/systemd/system/berth-forwarder.service /opt/berth-forwarder
  fi
  earlier=before-export-$(date +%s)
  mkdir -p "/etc/kubernetes/$earlier"
  for old in pki imported exported admin.conf super-admin.conf controller-manager.conf scheduler.conf; do
    [ ! -e "/etc/kubernetes/$old" ] || mv "/etc/kubernetes/$old" "/etc/kubernetes/$earlier"
  done
  [ ! -e @ETCD@ ] || mv @ETCD@ "@ETCD@.$earlier"
  cp -R pki /etc/kubernetes/pki
  cp -R files @FILES@
  cp -R etcd @ETCD@
  chmod 700 @ETCD@
  sync
  cp .berth-export @ETCD@.id
fi

if [ ! -e /etc/kubernetes/kubelet.conf ]; then
  kubeadm init --config kubeadm.yaml --skip-token-print --skip-phases addon \
    --ignore-preflight-errors DirAvailable--var-lib-etcd-exported "$@"
  exit
fi

# The machine is a node already, and keeps its kubelet and its pods.
for phase in 'certs all' 'kubeconfig admin' 'kubeconfig super-admin' 'kubeconfig controller-manager' \
  'kubeconfig scheduler' 'etcd local' 'control-plane all'; do
  # shellcheck disable=SC2086
  kubeadm init phase $phase --config kubeadm.yaml
done
timeout 300 sh -c 'until kubectl get --raw /readyz >/dev/null 2>&1; do sleep 1; done'
sh node.sh
kubeadm init phase upload-config all --config kubeadm.yaml
kubeadm init phase bootstrap-token --config kubeadm.yaml --skip-token-print
