# For `promtool test rules`. Each case lists all the alerts that fire.
rule_files: [../../../../../deploy/chart/monitoring/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: an agent that stays down, and not one that restarts or another program
    interval: 1m
    input_series:
      - series: 'up{instance="down", job="kube-system/eniac"}'
        values: 0x30
      - series: 'up{instance="restarts", job="kube-system/eniac"}'
        values: 1 0 0 0 1x26
      - series: 'up{instance="other", job="kubelet"}'
        values: 0x30
    promql_expr_test:
      - expr: &firing count by (alertname, instance) (ALERTS{alertstate="firing"})
        eval_time: 9m
        exp_samples: []
      - expr: *firing
        eval_time: 11m
        exp_samples:
          - { labels: '{alertname="EniacAgentDown", instance="down"}', value: 1 }

  - name: refusals that go on, and not a single burst
    interval: 1m
    input_series:
      - series: 'eniac_adds_total{instance="stuck", result="refused"}'
        values: 0+4x30
      - series: 'eniac_adds_total{instance="burst", result="refused"}'
        values: 0 9x29
      - series: 'eniac_adds_total{instance="busy", result="granted"}'
        values: 0+50x30
    promql_expr_test:
      - expr: *firing
        eval_time: 12m
        exp_samples:
          - { labels: '{alertname="EniacAddsRefused", instance="stuck"}', value: 1 }

  - name: one alert for a node with problems, by whether it still serves
    interval: 1m
    input_series:
      - series: 'eniac_ready{instance="empty"}'
        values: 0x40
      - series: 'eniac_problems{instance="empty"}'
        values: 1x40
      - series: 'eniac_ready{instance="serving"}'
        values: 1x40
      - series: 'eniac_problems{instance="serving"}'
        values: 2x40
      - series: 'eniac_ready{instance="starts"}'
        values: 0 0 1x38
      - series: 'eniac_problems{instance="starts"}'
        values: 1 1 0x38
    promql_expr_test:
      - expr: *firing
        eval_time: 14m
        exp_samples: []
      - expr: *firing
        eval_time: 31m
        exp_samples:
          - { labels: '{alertname="EniacNotReady", instance="empty"}', value: 1 }
          - { labels: '{alertname="EniacProblems", instance="serving"}', value: 1 }

  - name: slow ADDs, and not quick ones or none
    interval: 1m
    input_series:
      - series: 'eniac_add_duration_seconds_bucket{instance="slow", le="10"}'
        values: 0+5x30
      - series: 'eniac_add_duration_seconds_bucket{instance="slow", le="20"}'
        values: 0+10x30
      - series: 'eniac_add_duration_seconds_bucket{instance="slow", le="+Inf"}'
        values: 0+10x30
      - series: 'eniac_add_duration_seconds_bucket{instance="quick", le="10"}'
        values: 0+19x30
      - series: 'eniac_add_duration_seconds_bucket{instance="quick", le="20"}'
        values: 0+20x30
      - series: 'eniac_add_duration_seconds_bucket{instance="quick", le="+Inf"}'
        values: 0+20x30
      - series: 'eniac_add_duration_seconds_bucket{instance="idle", le="10"}'
        values: 0x30
      - series: 'eniac_add_duration_seconds_bucket{instance="idle", le="20"}'
        values: 0x30
      - series: 'eniac_add_duration_seconds_bucket{instance="idle", le="+Inf"}'
        values: 0x30
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="EniacAddsSlow", instance="slow"}', value: 1 }

  - name: under a tenth left, and not a node with none, which is not ready
    interval: 1m
    input_series:
      - series: 'eniac_addresses_remaining{instance="low"}'
        values: 9x40
      - series: 'eniac_addresses{instance="low", state="assigned"}'
        values: 91x40
      - series: 'eniac_addresses_remaining{instance="enough"}'
        values: 10x40
      - series: 'eniac_addresses{instance="enough", state="assigned"}'
        values: 90x40
      - series: 'eniac_addresses_remaining{instance="full"}'
        values: 0x40
      - series: 'eniac_addresses{instance="full", state="assigned"}'
        values: 100x40
    promql_expr_test:
      - expr: *firing
        eval_time: 31m
        exp_samples:
          - { labels: '{alertname="EniacAddressesLow", instance="low"}', value: 1 }

  - name: a mark that keeps coming back, and not one that passes
    interval: 1m
    input_series:
      - series: 'eniac_offerings_unavailable{instance="again", scope="addresses"}'
        values: 1 1 0 1 1 0 1 1 0 1 1 0 1 1 0 1 1 0 1 1 0
      - series: 'eniac_offerings_unavailable{instance="once", scope="card"}'
        values: 1 1 1 0x17
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - { labels: '{alertname="EniacOfferingUnavailable", instance="again"}', value: 1 }

  - name: calls that mostly fail, and not a few, or those for a full subnet
    interval: 1m
    input_series:
      - series: 'eniac_ec2_failures_total{instance="denied", kind="denied"}'
        values: 0+3x30
      - series: 'eniac_ec2_calls_total{instance="denied", action="CreateTags", code="AuthFailure"}'
        values: 0+3x30
      - series: 'eniac_ec2_calls_total{instance="denied", action="DescribeSubnets", code="OK"}'
        values: 0+1x30
      - series: 'eniac_ec2_failures_total{instance="few", kind="throttled"}'
        values: 0+1x30
      - series: 'eniac_ec2_calls_total{instance="few", action="CreateTags", code="OK"}'
        values: 0+9x30
      - series: 'eniac_ec2_failures_total{instance="full", kind="exhausted"}'
        values: 0+3x30
      - series: 'eniac_ec2_calls_total{instance="full", action="AssignPrivateIpAddresses", code="Other"}'
        values: 0+3x30
    promql_expr_test:
      - expr: *firing
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="EniacEc2CallsFailing", instance="denied"}', value: 1 }

  - name: tables that are nearly full
    interval: 1m
    input_series:
      - series: 'eniac_nat_established_flows{instance="node", table="pods"}'
        values: 50x40
      - series: 'eniac_nat_capacity{instance="node", table="pods"}'
        values: 100x40
      - series: 'eniac_nat_established_flows{instance="node", table="host", node="gpu-1"}'
        values: 85x40
      - series: 'eniac_nat_capacity{instance="node", table="host", node="gpu-1"}'
        values: 100x40
      - series: 'eniac_flow_cache_entries{instance="node", table="flows"}'
        values: 95x40
      - series: 'eniac_flow_cache_capacity{instance="node", table="flows"}'
        values: 100x40
      - series: 'eniac_flow_cache_entries{instance="node", table="once_cached"}'
        values: 85x40
      - series: 'eniac_flow_cache_capacity{instance="node", table="once_cached"}'
        values: 100x40
    promql_expr_test:
      - expr: *firing
        eval_time: 31m
        exp_samples:
          - { labels: '{alertname="EniacNatTableFilling", instance="node"}', value: 1 }
          - { labels: '{alertname="EniacFlowCacheFull", instance="node"}', value: 1 }
    alert_rule_test:
      - alertname: EniacNatTableFilling
        eval_time: 11m
        exp_alerts:
          - exp_labels: { severity: warning, instance: node, node: gpu-1, table: host }
            exp_annotations:
              summary: A NAT table is nearly full.
              description: >-
                The table "host" on gpu-1 is 85% full. Run `eniac flows` on the node to see whose flows fill it, or
                raise ENIAC_HOST_NAT_ENTRIES.

  - name: one flow that NAT refuses, lasting faults, and not the drops that are expected
    interval: 1m
    input_series:
      - series: 'eniac_dropped_packets_total{instance="nat", reason="nat_table_full"}'
        values: 0 0 1x18
      - series: 'eniac_dropped_packets_total{instance="link", reason="eni_down"}'
        values: 0+60x20
      - series: 'eniac_dropped_packets_total{instance="blip", reason="eni_down"}'
        values: 0 500x19
      - series: 'eniac_dropped_packets_total{instance="usual", reason="no_pod"}'
        values: 0+600x20
      - series: 'eniac_dropped_packets_total{instance="usual", reason="over_budget"}'
        values: 0+600x20
    promql_expr_test:
      - expr: *firing
        eval_time: 2m
        exp_samples:
          - { labels: '{alertname="EniacNatRefusingFlows", instance="nat"}', value: 1 }
      - expr: *firing
        eval_time: 15m
        exp_samples:
          - { labels: '{alertname="EniacPacketsDropped", instance="link"}', value: 1 }

  - name: each fault of a card at once, and only while it lasts
    interval: 1m
    input_series:
      - series: 'eniac_card_faults{instance="efa_driver_missing", fault="efa_driver_missing", card="4"}'
        values: _ 1 stale
      - series: 'eniac_card_faults{instance="efa_device_missing", fault="efa_device_missing", card="4"}'
        values: _ 1 stale
      - series: 'eniac_card_faults{instance="efa_port_down", fault="efa_port_down", card="4"}'
        values: _ 1 stale
      - series: 'eniac_card_faults{instance="eni_down", fault="eni_down", card="4"}'
        values: _ 1 stale
      - series: 'eniac_card_faults{instance="efa_errors", fault="efa_errors", card="4"}'
        values: _ 1 stale
      - series: 'eniac_card_faults{instance="allowance_exceeded", fault="allowance_exceeded", card="4"}'
        values: _ 1 stale
      - series: 'eniac_card_faults{instance="healthy", fault="eni_down"}'
        values: 0x3
    promql_expr_test:
      - expr: *firing
        eval_time: 1m
        exp_samples:
          - { labels: '{alertname="EniacEfaUnavailable", instance="efa_driver_missing"}', value: 1 }
          - { labels: '{alertname="EniacEfaUnavailable", instance="efa_device_missing"}', value: 1 }
          - { labels: '{alertname="EniacEfaUnavailable", instance="efa_port_down"}', value: 1 }
          - { labels: '{alertname="EniacEniDown", instance="eni_down"}', value: 1 }
          - { labels: '{alertname="EniacEfaErrors", instance="efa_errors"}', value: 1 }
          - { labels: '{alertname="EniacAllowanceExceeded", instance="allowance_exceeded"}', value: 1 }
      - expr: *firing
        eval_time: 2m
        exp_samples: []
