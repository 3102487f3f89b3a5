# Limits for every namespace that has the label.
apiVersion: berth.dev/v1alpha1
kind: TenantPolicy
metadata: {name: example-teams}
spec:
  namespaceSelector: {matchLabels: {platform.example.com/team: "true"}}
  allowed: {exposures: [Gateway], tunnels: [Builtin]}
  limits: {tenants: 2, workers: 6, loadBalancers: 1}
