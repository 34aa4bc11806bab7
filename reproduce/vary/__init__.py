"""`vary`: reruns the steps of a release under varied conditions, to find hidden dependencies."""
