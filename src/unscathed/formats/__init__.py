"""Files in and out: model files, TENNLab JSON, NIR and defect maps."""
