# A pool on the inventory. Enrol machines with `berth host enroll-command`, and then scale it up.
apiVersion: berth.dev/v1alpha1
kind: TenantCluster
metadata: {name: metal}
---
apiVersion: berth.dev/v1alpha1
kind: WorkerPool
metadata: {name: metal}
spec:
  cluster: metal
  replicas: 0
  hosts:
    selector: {matchLabels: {host.berth.dev/ssd: "true"}}
    spreadOver: topology.kubernetes.io/zone
    repair: {after: 5m}
