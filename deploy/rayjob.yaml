# `shardline batch` on a Ray cluster that KubeRay (1.6 or newer) makes for the job. See docs/containers.md.
# Set the image, and put requests.jsonl in a ReadWriteMany claim named shardline-batch.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: shardline-batch
spec:
  entrypoint: >-
    shardline batch Qwen/Qwen3-8B --input /data/requests.jsonl --output /data/results
    --device cuda --data-parallel-size 2
  backoffLimit: 2 # Each retry gets a new cluster, and resumes from the rows that were saved.
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          securityContext: &user
            runAsNonRoot: true
            fsGroup: 10001
            fsGroupChangePolicy: OnRootMismatch
          containers:
            - name: head
              image: &image shardline:0.1.0
              env: &env
                - {name: HF_HOME, value: /data/huggingface} # One download for all pods and retries.
              volumeMounts: &mounts
                - {name: data, mountPath: /data}
              resources:
                limits: {cpu: "4", memory: 16Gi}
          volumes: &volumes
            - name: data
              persistentVolumeClaim: {claimName: shardline-batch}
    workerGroupSpecs:
      # The GPUs of all these pods must add up to --data-parallel-size times --tensor-parallel-size.
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            securityContext: *user
            containers:
              - name: worker
                image: *image
                env: *env
                volumeMounts: *mounts
                resources:
                  limits: {cpu: "4", memory: 24Gi, nvidia.com/gpu: "1"}
            volumes: *volumes
