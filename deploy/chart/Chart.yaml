apiVersion: v2
name: eniac
description: An eBPF node agent that replaces the Amazon VPC CNI
type: application
version: 0.1.0
appVersion: 0.1.0
