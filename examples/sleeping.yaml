# Runs no pods at night, or after half an hour without users. A connection wakes it.
apiVersion: berth.dev/v1alpha1
kind: TenantCluster
metadata: {name: preview}
spec:
  sleep:
    afterIdle: 30m
    schedule: {sleep: "0 20 * * *", wake: "0 7 * * 1-5", timeZone: Europe/Berlin}
