"""DeepSpeed JSON presets, chosen by name with `--ds_config_path`."""
