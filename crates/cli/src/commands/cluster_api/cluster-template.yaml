apiVersion: cluster.x-k8s.io/v1beta2
kind: Cluster
metadata:
  name: "${CLUSTER_NAME}"
spec:
  controlPlaneRef: {apiGroup: berth.dev, kind: BerthControlPlane, name: "${CLUSTER_NAME}"}
  infrastructureRef: {apiGroup: berth.dev, kind: BerthCluster, name: "${CLUSTER_NAME}"}
---
apiVersion: berth.dev/v1alpha1
kind: BerthCluster
metadata:
  name: "${CLUSTER_NAME}"
---
apiVersion: berth.dev/v1alpha1
kind: BerthControlPlane
metadata:
  name: "${CLUSTER_NAME}"
spec:
  version: "${KUBERNETES_VERSION}"
  replicas: ${CONTROL_PLANE_MACHINE_COUNT}
---
apiVersion: berth.dev/v1alpha1
kind: BerthMachineTemplate
metadata:
  name: "${CLUSTER_NAME}-hosts"
spec:
  template:
    spec: {}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: MachineDeployment
metadata:
  name: "${CLUSTER_NAME}-hosts"
spec:
  clusterName: "${CLUSTER_NAME}"
  replicas: ${WORKER_MACHINE_COUNT}
  selector:
    matchLabels: {cluster.x-k8s.io/cluster-name: "${CLUSTER_NAME}"}
  rollout:
    # An inventory may have no spare for a surge.
    strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
  template:
    spec:
      clusterName: "${CLUSTER_NAME}"
      version: "${KUBERNETES_VERSION}"
      # Berth's agent joins the host, and needs no bootstrap data.
      bootstrap: {dataSecretName: ""}
      infrastructureRef: {apiGroup: berth.dev, kind: BerthMachineTemplate, name: "${CLUSTER_NAME}-hosts"}
