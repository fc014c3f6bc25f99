# The fields of a CNINode that aws-node and the resource controller use. EKS installs the original.
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: cninodes.vpcresources.k8s.aws
spec:
  group: vpcresources.k8s.aws
  scope: Cluster
  names: { kind: CNINode, plural: cninodes, singular: cninode }
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              properties:
                features:
                  type: array
                  items:
                    type: object
                    properties:
                      name: { type: string }
                      value: { type: string }
                tags:
                  type: object
                  additionalProperties: { type: string }
