apiVersion: v2
name: deltadeck
description: Delta checkpoints and self-healing for the training pods of recommendation models
type: application
version: 0.3.0
appVersion: 0.3.0
# Native sidecars, scheduling gates, webhook match conditions and the sleep hook.
kubeVersion: ">=1.30.0-0"
