# Trains on the file that data.yaml uploads. docs/kubernetes.md sets up the image and the Secret.
apiVersion: deltadeck.io/v1alpha1
kind: DeltaCheckpoint
metadata:
  name: ratings
spec:
  storage:
    uri: s3://my-bucket/ratings
    credentialsSecret: s3-keys
  every: 5s
---
apiVersion: batch/v1
kind: Job
metadata:
  name: ratings
spec:
  template:
    metadata:
      labels:
        deltadeck.io/checkpoint: ratings
    spec:
      restartPolicy: Never
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: trainer
          image: deltadeck-examples:0.3.0
          command: [python, examples/ratings/train.py, /data/ratings.dat]
          args: [--steps=5000, --step-delay=0.05]
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: ratings, mountPath: /data, readOnly: true}
      volumes:
        - name: ratings
          persistentVolumeClaim: {claimName: ratings}
