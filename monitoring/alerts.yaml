# Prometheus rules for Berth. For the Prometheus Operator, this is the spec of a PrometheusRule.
groups:
  - name: berth
    rules:
      - alert: BerthOperatorAbsent
        expr: absent(berth_operator_leader == 1)
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No replica of Berth's operator leads, so no tenant is repaired or renewed.
      - alert: BerthReconcileErrors
        expr: sum by (kind) (rate(berth_reconcile_errors_total[10m])) > 0
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Rounds for a {{ $labels.kind }} keep failing. The operator's log names it.
      - alert: BerthNotReady
        expr: max by (kind, resource_namespace, name) (berth_ready{kind!~"JoinToken|Operation|Backup|Restore"}) == 0
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.kind }} {{ $labels.resource_namespace }}/{{ $labels.name }} is not ready. Its conditions say why."
      - alert: BerthCertificatesNotRenewed
        expr: max by (resource_namespace, name) (berth_leaves_renewal_seconds) < time()
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: The certificates of tenant {{ $labels.resource_namespace }}/{{ $labels.name }} are overdue for renewal.
      - alert: BerthCAExpiresSoon
        expr: max by (resource_namespace, name) (berth_ca_expiry_seconds) - time() < 30 * 86400
        labels: {severity: warning}
        annotations:
          summary: A CA of tenant {{ $labels.resource_namespace }}/{{ $labels.name }} expires within 30 days. Rotate it.
      - alert: BerthBackupOverdue
        expr: time() - max by (resource_namespace, name) (berth_backup_due_seconds) > 3600
        labels: {severity: critical}
        annotations:
          summary: Tenant {{ $labels.resource_namespace }}/{{ $labels.name }} has no backup as new as its schedule asks for. BackedUp says why.
      - alert: BerthBackupNotRestorable
        expr: max by (resource_namespace, name) (berth_backup_drill_failed) == 1
        labels: {severity: critical}
        annotations:
          summary: The last drill of tenant {{ $labels.resource_namespace }}/{{ $labels.name }} has failed. BackupRestorable says why.

  - name: berth-tenants
    rules:
      - alert: BerthComponentDown
        expr: max by (tenant_namespace, tenant, tenant_component, member) (berth_component_up) == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The {{ $labels.tenant_component }} of tenant {{ $labels.tenant_namespace }}/{{ $labels.tenant }} does not answer.
      - alert: BerthApiErrors
        expr: |
          sum by (tenant_namespace, tenant) (rate(apiserver_request_total{tenant!="", code=~"5.."}[5m]))
            / sum by (tenant_namespace, tenant) (rate(apiserver_request_total{tenant!=""}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of the requests to tenant {{ $labels.tenant_namespace }}/{{ $labels.tenant }} fail.
      - alert: BerthEtcdHasNoLeader
        expr: max by (tenant_namespace, tenant) (etcd_server_has_leader{tenant!=""}) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The etcd of tenant {{ $labels.tenant_namespace }}/{{ $labels.tenant }} has no leader.
      - alert: BerthEtcdNearQuota
        expr: |
          max by (tenant_namespace, tenant) (
            etcd_mvcc_db_total_size_in_use_in_bytes{tenant!=""} / etcd_server_quota_backend_bytes{tenant!=""}
          ) > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Tenant {{ $labels.tenant_namespace }}/{{ $labels.tenant }} has used 80% of its etcd's quota. Grow its volume.
