apiVersion: v2
name: kvpeer
description: A KV cache on each GPU host, which that host's LLM engines share with the whole fleet
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.30.0-0"
