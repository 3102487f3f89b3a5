# A tenant and two workers that are pods.
apiVersion: berth.dev/v1alpha1
kind: TenantCluster
metadata: {name: demo}
---
apiVersion: berth.dev/v1alpha1
kind: WorkerPool
metadata: {name: demo}
spec: {cluster: demo, replicas: 2}
