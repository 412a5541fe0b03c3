records: { path: "{data}", source: local, converter: alpaca }
