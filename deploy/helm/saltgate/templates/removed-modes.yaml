{{- /*
Stops an upgrade from the modes envoy-gateway and istio, whose route led straight to vLLM. Helm deletes old objects last,
and in no order that we can set, so the route must be gone before it starts. Such a release shows in its values, or else
by its Service for vLLM, which was not headless.
*/}}
{{- $name := include "saltgate.name" . }}
{{- $namespace := .Release.Namespace }}
{{- $hasValues := or (ne (.Values.mode | default "standalone") "standalone") (pick (.Values.gateway | default dict) "name" "hostname" "podNamespace" "allowedCIDRs" "securityPolicy" | values | compact) }}
{{- $hasService := ne (lookup "v1" "Service" $namespace (print $name "-vllm") | dig "spec" "clusterIP" "None") "None" }}
{{- if or $hasValues $hasService }}
{{- fail (`The modes envoy-gateway and istio are gone, and so are the values mode and gateway. In their place, httpRoute attaches our own Envoy to your Gateway.
If this release ran in one of them, take these steps in order. Clients get errors from step 2 until step 3 is done.
Don't uninstall the release, which would delete the network policy that guards vLLM.
1. Copy the Secret SECRET from the namespace of your gateway's pods into NAMESPACE, where our pods will need it.
   Remove mode and gateway from your values, and set httpRoute.parentRefs and httpRoute.hostnames.
   The Gateway's own policies will apply again, so put there what gateway.allowedCIDRs and gateway.securityPolicy said.
2. Pause any tool that would put deleted objects back. Delete the old route, any route of your own to NAME-vllm, and then that Service:
     kubectl -n NAMESPACE delete httproute NAME         # envoy-gateway
     kubectl -n NAMESPACE delete virtualservice NAME    # istio
     kubectl -n NAMESPACE delete service NAME-vllm
3. Upgrade with the new values, and without --reuse-values.
4. Only now remove the old gates, which Helm has kept, and the sidecar in your gateway's pods.
     envoy-gateway: take the EnvoyProxy NAME out of your Gateway's infrastructure.parametersRef, and run
       kubectl -n NAMESPACE delete envoyproxy,securitypolicy,envoypatchpolicy NAME
     istio: delete the EnvoyFilter NAME in the gateway's namespace, and upgrade Istio's gateway chart without our values.` | replace "NAMESPACE" $namespace | replace "NAME" $name | replace "SECRET" .Values.secretName) }}
{{- end }}
