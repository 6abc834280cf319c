// What is sorted: a position, and then its key from the lowest word up.
const int SPAN = {{ runs.span }};
#define ROWS {{ size(runs.rows) }}
#define LENGTH {{ size(runs.length) }}
#define RUNS {{ size(runs.count) }}
#define KEPT {{ size(runs.kept) }}

{% if runs.words == 2 %}
#define Entry uvec2
Entry from_words(uint words[2]) { return Entry(words[0], words[1]); }
uint[2] to_words(Entry entry) { return uint[](entry.x, entry.y); }
bool precedes(Entry a, Entry b) { return mix(a.y < b.y, a.x < b.x, a.y == b.y); }
{% else %}
#define Entry uvec4
Entry from_words(uint words[4]) { return Entry(words[0], words[1], words[2], 0); }
uint[4] to_words(Entry entry) { return uint[](entry.x, entry.y, entry.z, 0); }
bool precedes(Entry a, Entry b) {
    return mix(a.z < b.z, mix(a.y < b.y, a.x < b.x, a.y == b.y), a.z == b.z);
}
{% endif %}

// The last run of a row may be short.
int entries_in(int run) {
    return run < RUNS ? min(KEPT, LENGTH - run * SPAN) : 0;
}
