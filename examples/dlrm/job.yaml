# Trains on generated clicks, on two pods. docs/kubernetes.md sets up the image and the Secret.
apiVersion: deltadeck.io/v1alpha1
kind: DeltaCheckpoint
metadata:
  name: dlrm
spec:
  storage:
    uri: s3://my-bucket/dlrm
    credentialsSecret: s3-keys
  every: 5s
  # A restarted trainer reads its state from the node, and not from the bucket.
  cache: {size: 1Gi}
---
# Gives rank 0 the name dlrm-0.dlrm, at which the ranks meet.
apiVersion: v1
kind: Service
metadata:
  name: dlrm
spec:
  clusterIP: None
  selector:
    batch.kubernetes.io/job-name: dlrm
  publishNotReadyAddresses: true
---
apiVersion: batch/v1
kind: Job
metadata:
  name: dlrm
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  template:
    metadata:
      labels:
        deltadeck.io/checkpoint: dlrm
    spec:
      subdomain: dlrm
      # After a crash the trainers restart inside their pods.
      restartPolicy: OnFailure
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: deltadeck-examples:0.3.0
          command: [python, examples/dlrm/train.py]
          args: [--steps=2000, --step-delay=0.05]
          env:
            - {name: MASTER_ADDR, value: dlrm-0.dlrm}
            - {name: MASTER_PORT, value: "29500"}
            - {name: WORLD_SIZE, value: "2"}
            - name: RANK
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/job-completion-index']"}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
