"""The event engine: sparse recurrent networks with delays, under RISP's rules."""
