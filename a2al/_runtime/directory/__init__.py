"""Publishing an agent's records and listings, and finding those of others.

Start with `api`, which has what `Agent` calls. `publications` keeps an agent's records published, and
`publications_sql` remembers them between runs. `awake` finds out which providers answer, and `duplicates`
notices when the agent is live on another node too.
"""
