apiVersion: v2
name: shardline
description: Shardline's coordinators and their gangs of workers
type: application
version: 0.1.0
appVersion: "0.1.0"
# A worker names its gang after the pod-index label, which StatefulSets set from 1.28.
kubeVersion: ">=1.28.0-0"
