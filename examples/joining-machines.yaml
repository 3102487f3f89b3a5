# The Secret that the JoinToken names in its status holds a `kubeadm join` command that works for two hours.
apiVersion: berth.dev/v1alpha1
kind: TenantCluster
metadata: {name: edge}
---
apiVersion: berth.dev/v1alpha1
kind: JoinToken
metadata: {name: edge}
spec: {cluster: edge, ttl: 2h}
