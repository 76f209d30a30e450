"""Episodes, and the runs that they are part of. Start with `run`, `episode` and `gate`.

to begin one         api, owned, options, defaults, rules, instrumentation, variables
the owner's side     run, plan, journals, leftovers, evaluation_tapes, run_folder, litter
each process's side  episode, context, run_state, reporter, closure
one call             calls, call_site, canonicaliser, source_text, gate, matching, turns, recorder, observer
what is refused      misses, diagnostic, damage, outgoing, addresses, refusals
"""
