# A volume for the ratings file, and a pod to fill it through:
#   kubectl apply -f examples/ratings/data.yaml
#   kubectl wait --for=condition=Ready pod/ratings-upload
#   kubectl cp ratings.dat ratings-upload:/data/ratings.dat
#   kubectl delete pod ratings-upload --now
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: ratings
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 1Gi}
---
apiVersion: v1
kind: Pod
metadata:
  name: ratings-upload
spec:
  restartPolicy: Never
  securityContext:
    runAsNonRoot: true
    fsGroup: 1000
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: upload
      image: deltadeck-examples:0.3.0
      command: [sleep, "3600"]
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: ratings, mountPath: /data}
  volumes:
    - name: ratings
      persistentVolumeClaim: {claimName: ratings}
