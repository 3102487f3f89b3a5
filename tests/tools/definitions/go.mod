// Only the CustomResourceDefinitions in these modules are used. Nothing is built, so do not tidy this file.
module berth.dev/tools/definitions

go 1.26.2

require (
	sigs.k8s.io/cluster-inventory-api v0.2.0
	sigs.k8s.io/gateway-api v1.5.1
)
