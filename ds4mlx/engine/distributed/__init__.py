"""One model across several Macs, on `mx.distributed`."""
