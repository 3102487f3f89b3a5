# A tenant whose pods are ordinary pods of the management cluster. Nothing in it is privileged.
apiVersion: berth.dev/v1alpha1
kind: TenantCluster
metadata: {name: apps}
---
apiVersion: berth.dev/v1alpha1
kind: WorkerPool
metadata: {name: apps}
spec:
  cluster: apps
  shared: {capacity: {memory: 8Gi}}
