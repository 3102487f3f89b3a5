# For `promtool test rules`. In each case all is well for 20 minutes, and then the alert's cause begins.
rule_files: [alerts.yaml]
tests:
  - name: BerthOperatorAbsent
    input_series:
      - {series: 'berth_operator_leader', values: 1x20 0x60}
    alert_rule_test:
      - {alertname: BerthOperatorAbsent, eval_time: 20m, exp_alerts: []}
      - alertname: BerthOperatorAbsent
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: No replica of Berth's operator leads, so no tenant is repaired or renewed.
  - name: BerthReconcileErrors
    input_series:
      - {series: 'berth_reconcile_errors_total{kind="WorkerPool"}', values: 5x20 5+1x60}
    alert_rule_test:
      - {alertname: BerthReconcileErrors, eval_time: 20m, exp_alerts: []}
      - alertname: BerthReconcileErrors
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning, kind: WorkerPool}
            exp_annotations:
              summary: Rounds for a WorkerPool keep failing. The operator's log names it.
  - name: BerthNotReady
    input_series:
      - {series: 'berth_ready{kind="TenantCluster", resource_namespace="team", name="demo"}', values: 1x20 0x60}
      - {series: 'berth_ready{kind="JoinToken", name="expired"}', values: 0x80}
    alert_rule_test:
      - {alertname: BerthNotReady, eval_time: 20m, exp_alerts: []}
      - alertname: BerthNotReady
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: critical, kind: TenantCluster, resource_namespace: team, name: demo}
            exp_annotations:
              summary: TenantCluster team/demo is not ready. Its conditions say why.
  - name: BerthCertificatesNotRenewed
    input_series:
      - {series: 'berth_leaves_renewal_seconds{kind="TenantCluster", resource_namespace="team", name="demo"}', values: 1200x80}
    alert_rule_test:
      - {alertname: BerthCertificatesNotRenewed, eval_time: 20m, exp_alerts: []}
      - alertname: BerthCertificatesNotRenewed
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: critical, resource_namespace: team, name: demo}
            exp_annotations:
              summary: The certificates of tenant team/demo are overdue for renewal.
  - name: BerthCAExpiresSoon
    input_series:
      - {series: 'berth_ca_expiry_seconds{kind="TenantCluster", resource_namespace="team", name="demo"}', values: 2593260x80}
    alert_rule_test:
      - {alertname: BerthCAExpiresSoon, eval_time: 20m, exp_alerts: []}
      - alertname: BerthCAExpiresSoon
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning, resource_namespace: team, name: demo}
            exp_annotations:
              summary: A CA of tenant team/demo expires within 30 days. Rotate it.
  - name: BerthBackupOverdue
    input_series:
      - {series: 'berth_backup_due_seconds{kind="TenantCluster", resource_namespace="team", name="demo"}', values: 1200x90}
    alert_rule_test:
      - {alertname: BerthBackupOverdue, eval_time: 20m, exp_alerts: []}
      - alertname: BerthBackupOverdue
        eval_time: 85m
        exp_alerts:
          - exp_labels: {severity: critical, resource_namespace: team, name: demo}
            exp_annotations:
              summary: Tenant team/demo has no backup as new as its schedule asks for. BackedUp says why.
  - name: BerthBackupNotRestorable
    input_series:
      - {series: 'berth_backup_drill_failed{kind="TenantCluster", resource_namespace="team", name="demo"}', values: 0x30 1x60}
    alert_rule_test:
      - {alertname: BerthBackupNotRestorable, eval_time: 20m, exp_alerts: []}
      - alertname: BerthBackupNotRestorable
        eval_time: 85m
        exp_alerts:
          - exp_labels: {severity: critical, resource_namespace: team, name: demo}
            exp_annotations:
              summary: The last drill of tenant team/demo has failed. BackupRestorable says why.
  - name: BerthComponentDown
    input_series:
      - {series: 'berth_component_up{tenant_namespace="team", tenant="demo", tenant_component="scheduler"}', values: 1x20 0x60}
    alert_rule_test:
      - {alertname: BerthComponentDown, eval_time: 20m, exp_alerts: []}
      - alertname: BerthComponentDown
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, tenant_namespace: team, tenant: demo, tenant_component: scheduler}
            exp_annotations:
              summary: The scheduler of tenant team/demo does not answer.
  - name: BerthApiErrors
    input_series:
      - {series: 'apiserver_request_total{tenant_namespace="team", tenant="demo", code="200"}', values: 0+100x80}
      - {series: 'apiserver_request_total{tenant_namespace="team", tenant="demo", code="503"}', values: 0+1x20 20+20x60}
    alert_rule_test:
      - {alertname: BerthApiErrors, eval_time: 20m, exp_alerts: []}
      - alertname: BerthApiErrors
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, tenant_namespace: team, tenant: demo}
            exp_annotations:
              summary: Over 5% of the requests to tenant team/demo fail.
  - name: BerthEtcdHasNoLeader
    input_series:
      - {series: 'etcd_server_has_leader{tenant_namespace="team", tenant="demo", member="a"}', values: 0x80}
      - {series: 'etcd_server_has_leader{tenant_namespace="team", tenant="demo", member="b"}', values: 1x20 0x60}
    alert_rule_test:
      - {alertname: BerthEtcdHasNoLeader, eval_time: 20m, exp_alerts: []}
      - alertname: BerthEtcdHasNoLeader
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, tenant_namespace: team, tenant: demo}
            exp_annotations:
              summary: The etcd of tenant team/demo has no leader.
  - name: BerthEtcdNearQuota
    input_series:
      - {series: 'etcd_mvcc_db_total_size_in_use_in_bytes{tenant_namespace="team", tenant="demo"}', values: 70x20 90x60}
      - {series: 'etcd_server_quota_backend_bytes{tenant_namespace="team", tenant="demo"}', values: 100x80}
    alert_rule_test:
      - {alertname: BerthEtcdNearQuota, eval_time: 20m, exp_alerts: []}
      - alertname: BerthEtcdNearQuota
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning, tenant_namespace: team, tenant: demo}
            exp_annotations:
              summary: Tenant team/demo has used 80% of its etcd's quota. Grow its volume.
