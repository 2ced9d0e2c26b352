version: 1
tenants:
  search:
    keys: [search-0123456789abcdef, search-fedcba9876543210]
    weight: 3
  nightly:
    keys:
      - "00000000000000001234"
    weight: 0.5
    max-requests-in-flight: 64
    max-tokens-per-minute: 200000
  prometheus:
    keys: [metrics-0123456789abcdef]
    role: metrics
  admin:
    keys: [admin-0123456789abcdef]
    role: operator
