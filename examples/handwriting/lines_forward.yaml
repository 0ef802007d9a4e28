extends: lines.yaml
model: {directions: 1}
