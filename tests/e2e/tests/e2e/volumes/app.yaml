# Counts in two volumes, first in one and then in the other. So at any one moment the first is level, or one ahead.
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: app}
spec:
  selector:
    matchLabels: {app: app}
  template:
    metadata:
      labels: {app: app}
      annotations:
        berth.dev/backup-hook-before: '["sh", "-c", "test ! -e /tmp/refuse && touch /first/prepared"]'
        berth.dev/backup-hook-after: '["rm", "-f", "/first/prepared"]'
    spec:
      terminationGracePeriodSeconds: 1
      containers:
      - name: app
        image: sandbox.local/busybox:latest
        command:
        - sh
        - -ec
        - |
          mkdir -p /tmp; touch /first/count /second/count
          echo $(wc -l </first/count) $(wc -l </second/count) $(ls /first/prepared) >/tmp/found
          cp /first/count /second/count
          while usleep 100000; do echo >>/first/count; echo >>/second/count; done
        startupProbe: {exec: {command: [test, -s, /tmp/found]}, periodSeconds: 1, timeoutSeconds: 10, failureThreshold: 60}
        volumeMounts:
        - {name: first, mountPath: /first}
        - {name: second, mountPath: /second}
        - {name: cache, mountPath: /cache}
  volumeClaimTemplates:
  - metadata: {name: first}
    spec: &claim
      accessModes: [ReadWriteOnce]
      resources: {requests: {storage: 1Gi}}
  - metadata: {name: second}
    spec: *claim
  - metadata:
      name: cache
      annotations: {berth.dev/backup: "false"}
    spec: *claim
---
apiVersion: v1
kind: PersistentVolume
metadata: {name: theirs}
spec:
  accessModes: [ReadWriteOnce]
  capacity: {storage: 1Gi}
  csi: {driver: disks.example.com, volumeHandle: disk-1}
