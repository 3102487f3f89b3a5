apiVersion: berth.dev/v1alpha1
kind: BerthClusterTemplate
metadata: {name: berth}
spec: {template: {spec: {}}}
---
apiVersion: berth.dev/v1alpha1
kind: BerthControlPlaneTemplate
metadata: {name: berth}
spec: {template: {spec: {}}}
---
apiVersion: berth.dev/v1alpha1
kind: BerthMachineTemplate
metadata: {name: berth}
spec: {template: {spec: {}}}
---
# A class must name a bootstrap template. Berth's agent joins the host, and does not read it.
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata: {name: berth}
spec: {template: {spec: {format: cloud-config}}}
---
apiVersion: cluster.x-k8s.io/v1beta2
kind: ClusterClass
metadata: {name: berth}
spec:
  infrastructure:
    templateRef: {apiVersion: berth.dev/v1alpha1, kind: BerthClusterTemplate, name: berth}
  controlPlane:
    templateRef: {apiVersion: berth.dev/v1alpha1, kind: BerthControlPlaneTemplate, name: berth}
  workers:
    machineDeployments:
      - class: hosts
        bootstrap:
          templateRef: {apiVersion: bootstrap.cluster.x-k8s.io/v1beta2, kind: KubeadmConfigTemplate, name: berth}
        infrastructure:
          templateRef: {apiVersion: berth.dev/v1alpha1, kind: BerthMachineTemplate, name: berth}
        rollout:
          # An inventory may have no spare for a surge.
          strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 0, maxUnavailable: 1}}
