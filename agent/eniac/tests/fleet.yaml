subnets:
  - name: nodes
    cidr: 10.0.0.0/23
    used: 20
  - name: pods
    cidr: 100.64.0.0/23
other-ranges: [172.20.0.0/16, 10.1.0.0/16]
groups:
  - name: training
    instance-type: p5.48xlarge
    efa: current-with-enas
    nodes: 8
    pods-per-node: 10
    subnet: nodes
    pod-subnet: pods
  - name: system
    instance-type: m5.xlarge
    nodes: 3
    pods-per-node: 20
    prefixes: true
    subnet: nodes
