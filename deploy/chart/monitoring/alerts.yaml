groups:
  - name: eniac
    rules:
      - alert: EniacAgentDown
        expr: up{job=~".*eniac.*"} == 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: eniac does not answer.
          description: >-
            eniac on {{ or $labels.node $labels.instance }} cannot be scraped. While it is down, running pods keep
            their network and new ones cannot start. Run `eniac doctor` on the node.

      - alert: EniacAddsRefused
        expr: increase(eniac_adds_total{result="refused"}[5m]) > 0
        for: 10m
        labels:
          severity: critical
        annotations:
          summary: Pods are being refused a network.
          description: >-
            {{ or $labels.node $labels.instance }} keeps refusing pods. Their events have the cause and the fix.
            Run `eniac status` on the node, then `eniac doctor`.

      - alert: EniacNotReady
        expr: eniac_ready == 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: A node has no address for another pod.
          description: >-
            A new pod on {{ or $labels.node $labels.instance }} would get no address. Run `eniac status` on the node.

      - alert: EniacProblems
        expr: eniac_problems > 0 and eniac_ready == 1
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: A node that still serves pods has a lasting problem.
          description: >-
            {{ or $labels.node $labels.instance }} reports {{ $value }} of them. Run `eniac status` on the node for
            each cause and fix.

      - alert: EniacAddsSlow
        expr: histogram_quantile(0.9, rate(eniac_add_duration_seconds_bucket[10m])) > 10
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Pods wait long for their addresses.
          description: >-
            One pod in ten on {{ or $labels.node $labels.instance }} waits for more than 10 s. Run `eniac status` on
            the node to see what for, and consider a WARM_IP_TARGET.

      - alert: EniacAddressesLow
        expr: >-
          eniac_addresses_remaining > 0
          and 9 * eniac_addresses_remaining < ignoring (state) eniac_addresses{state="assigned"}
        for: 30m
        labels:
          severity: info
        annotations:
          summary: A node has less than a tenth of its addresses left.
          description: >-
            {{ or $labels.node $labels.instance }} can address {{ $value }} more pods. Run `eniac status` on the node
            to see whether slots or a subnet set that limit.

      # A mark lapses before each new try, so it is not there at every scrape.
      - alert: EniacOfferingUnavailable
        expr: max_over_time(eniac_offerings_unavailable[5m]) > 0
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: A subnet, a card or an ENI keeps refusing to give addresses.
          description: >-
            EC2 keeps refusing {{ or $labels.node $labels.instance }} in the scope "{{ $labels.scope }}". Run
            `eniac status` on the node for EC2's answer, and `eniac doctor` for the subnets' free addresses.

      - alert: EniacEc2CallsFailing
        expr: >-
          rate(eniac_ec2_failures_total{kind=~"throttled|denied|unanswered"}[15m])
          / ignoring (kind) group_left sum without (action, code) (rate(eniac_ec2_calls_total[15m])) > 0.5
        for: 20m
        labels:
          severity: warning
        annotations:
          summary: Most calls to EC2 fail.
          description: >-
            {{ $value | humanizePercentage }} of the EC2 calls of {{ or $labels.node $labels.instance }} are
            {{ $labels.kind }}, so its pool may not grow. Run `eniac doctor` on the node.

      - alert: EniacNatTableFilling
        expr: eniac_nat_established_flows / eniac_nat_capacity > 0.8
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: A NAT table is nearly full.
          description: >-
            The table "{{ $labels.table }}" on {{ or $labels.node $labels.instance }} is
            {{ $value | humanizePercentage }} full. Run `eniac flows` on the node to see whose flows fill it, or raise
            {{ if eq $labels.table "host" }}ENIAC_HOST_NAT_ENTRIES{{ else }}ENIAC_NAT_ENTRIES{{ end }}.

      - alert: EniacNatRefusingFlows
        expr: increase(eniac_dropped_packets_total{reason=~"nat_table_full|nat_share_spent|nat_ports_exhausted"}[5m]) > 0
        labels:
          severity: critical
        annotations:
          summary: Pods' new connections to outside the VPC are dropped.
          description: >-
            {{ or $labels.node $labels.instance }} drops new flows for the reason {{ $labels.reason }}. Run
            `eniac monitor` on the node to see whose, and `eniac flows` to see what holds the ports.

      # The other reasons are expected: a pod has gone, a budget is spent, or the packet is sent again.
      - alert: EniacPacketsDropped
        expr: rate(eniac_dropped_packets_total{reason=~"eni_down|no_vlan_router|orphan_fragment|rewrite_failed|ipsec_policy"}[5m]) > 0.1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Pods' packets are dropped.
          description: >-
            {{ or $labels.node $labels.instance }} drops {{ $value | humanize }} packets a second for the reason
            {{ $labels.reason }}. Run `eniac monitor` on the node to see whose, then `eniac explain POD DEST`.

      - alert: EniacFlowCacheFull
        expr: eniac_flow_cache_entries / eniac_flow_cache_capacity > 0.9
        for: 30m
        labels:
          severity: info
        annotations:
          summary: The flow cache is nearly full.
          description: >-
            The table "{{ $labels.table }}" on {{ or $labels.node $labels.instance }} is
            {{ $value | humanizePercentage }} full. Flows beyond it cost more CPU, and lose nothing. Run `eniac flows`
            on the node.

      # The agent has already debounced the faults, so the next four alerts do not wait.
      - alert: EniacEfaUnavailable
        expr: eniac_card_faults{fault=~"efa_driver_missing|efa_device_missing|efa_port_down|efa_unresponsive"} > 0
        labels:
          severity: critical
        annotations:
          summary: An attached EFA cannot be used.
          description: >-
            {{ or $labels.node $labels.instance }} has the fault {{ $labels.fault }}{{ with $labels.card }} on card
            {{ . }}{{ end }}, so jobs that need its EFAs fail or run slowly. Run `eniac doctor` on the node.

      - alert: EniacEniDown
        expr: eniac_card_faults{fault="eni_down"} > 0
        labels:
          severity: critical
        annotations:
          summary: An ENI has no link or no carrier.
          description: >-
            An ENI{{ with $labels.card }} on card {{ . }}{{ end }} of {{ or $labels.node $labels.instance }} is down, and its pods
            are cut off from the VPC. Run `eniac status` on the node to see which pods they are.

      - alert: EniacEfaErrors
        expr: eniac_card_faults{fault="efa_errors"} > 0
        labels:
          severity: warning
        annotations:
          summary: An EFA's error counters are rising.
          description: >-
            The EFA on card {{ $labels.card }} of {{ or $labels.node $labels.instance }} loses packets, or its peers do not
            answer. Run `eniac status` on the node to see which counter rises.

      - alert: EniacAllowanceExceeded
        expr: eniac_card_faults{fault="allowance_exceeded"} > 0
        labels:
          severity: warning
        annotations:
          summary: EC2 is queueing or dropping packets that exceed an allowance.
          description: >-
            An ENI on card {{ $labels.card }} of {{ or $labels.node $labels.instance }} exceeds one of the instance's
            allowances. Run `eniac status` on the node to see which.
