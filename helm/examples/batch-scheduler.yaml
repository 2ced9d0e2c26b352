# A gang that Volcano starts whole or not at all, with a cloud identity for its init container. For Kueue, drop
# schedulerName, annotations and extraObjects, and set worker.labels to {kueue.x-k8s.io/queue-name: QUEUE}.
model: /cache/model
gang:
  hosts: 2
  ranksPerHost: 8
cache:
  existingClaim: models
serviceAccount:
  create: true
  annotations: {eks.amazonaws.com/role-arn: "arn:aws:iam::111122223333:role/read-models"}
coordinator:
  initContainers:
    - name: download
      image: amazon/aws-cli
      args: [s3, sync, "s3://models/qwen3-235b", /cache/model]
      env: [{name: HOME, value: /tmp}]
      volumeMounts: [{name: cache, mountPath: /cache}, {name: tmp, mountPath: /tmp}]
      securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
worker:
  schedulerName: volcano
  annotations: {scheduling.k8s.io/group-name: llm}
extraObjects:
  - apiVersion: scheduling.volcano.sh/v1beta1
    kind: PodGroup
    metadata: {name: llm}
    spec: {minMember: 2, queue: default}
