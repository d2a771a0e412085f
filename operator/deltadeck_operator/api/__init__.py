"""The resource, the pods and the actions as plain data, which every other group shares."""
