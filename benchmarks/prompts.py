"""User messages of three kinds, which a drafter finds more or less easy to foresee."""

PARAGRAPHS = [
    "The town library opened in 1911, after a local miller left his house and his books to the council. For many "
    "years it had only two rooms, and the librarian lived upstairs with her family. Visitors was expected to wash "
    "their hands before they touched anything. In the winter, farmers came in to read the newspapers beside the stove, "
    "and children did there homework at a long oak table. A new wing was added in 1964, when the town began to grow. "
    "Today the building holds more than forty thousand books, a small collection of maps and a room for meetings. It "
    "recieves about three hundred visitors a day. The old stove is still in the corner, although nobody has lit it "
    "since the roof was repaired.",
    "Making bread at home is easier than most people beleive. You need only flour, water, salt and yeast, and most of "
    "the work is done while you wait. First, mix the ingredients in a large bowl until no dry flour remains. Then "
    "cover the bowl with a damp cloth and leave it in a warm place for two hours. When the dough have doubled in size, "
    "turn it onto the table and fold it a few times. Shape it into a ball and let it rest again while the oven heats. "
    "Bake the loaf for about forty minutes, or untill the crust is dark brown. It is tempting to cut a slice at once, "
    "but the bread will taste better if you let it cool on a rack for an hour.",
    "Our team finished moving the billing system to the new servers last Thursday. The work took three weeks longer "
    "then we had planned, mostly because the old database contained thousands of duplicate records. Each of them had "
    "to be checked by hand before it could be removed. Customers were not affected, apart from a short pause on "
    "Wednesday night. Since the move, invoices are created in about half the time, and the number of failed payments "
    "have fallen sharply. We still need to update the manual and to train the support staff, which will definately "
    "happen before the end of the month. The old servers will stay online until then, in case we find that anything "
    "is missing. Thank you all for your patience during a difficult project.",
    "Honey bees live in colonies that can hold fifty thousand insects at the height of summer. Each colony has a "
    "single queen, who lays all of the eggs. The workers does almost everything else: they clean the cells, feed the "
    "young, guard the entrance and gather food. When a worker finds a good patch of flowers, she returns to the hive "
    "and performs a dance that tells the others where to fly. The angle of the dance shows the direction, and it's "
    "length shows the distance. In the autumn the colony becomes much smaller. The remaining bees form a tight ball "
    "around the queen and shiver to keep her warm. They survive on the honey that they stored, so a carefull keeper "
    "never takes all of it away.",
    "We left the village early in the morning, while the valley was still full of mist. The path climbed through a "
    "forest of pines and then crossed a wide meadow, where a few cows was grazing. By noon we had reached the lake. "
    "The water was so cold that none of us wanted to swim, so we sat on the rocks and ate our sandwiches. In the "
    "afternoon the wether changed very quickly. Dark clouds came over the ridge, and we heard thunder in the "
    "distance. Luckily, my brother remembered a hut that he had saw on the map, and we arrived there just as the rain "
    "began. The owner gave us hot soup and dry blankets, and we decided to stay for the night.",
    "Regular sleep is one of the simplest ways to improve your health. Most adults needs between seven and nine hours "
    "each night, but many get far less. A lack of sleep makes it harder to concentrate, and it can also effect your "
    "mood and your appetite. Doctors suggest going to bed at the same time every evening, even at the weekend. The "
    "bedroom should be dark, quiet and fairly cool. It also helps to avoid coffee in the afternoon and to put your "
    "phone away an hour before bed. If you cannot fall asleep, it is better to get up and read for a while than to "
    "lie awake worrying. These habits may feel unecessary at first, but most people notice a difference within a few "
    "weeks.",
]

PROMPTS: dict[str, list[str]] = {
    "chat": [
        "I have a free weekend in a city that I have never visited. How should I plan it?",
        "Explain why the sky is blue in the day and red at sunset.",
        "What should I think about before I adopt a dog?",
        "Write a short story about a lighthouse keeper who receives an unexpected letter.",
        "I get nervous when I speak in front of my colleagues. What can I do about it?",
        "What are the advantages and disadvantages of renting a home instead of buying one?",
    ],
    "code": [
        "Write a Python function that merges two sorted lists into one sorted list, and show how to call it.",
        "Write a Python class for a bank account, with methods to deposit, to withdraw and to print the balance.",
        "Write a Python script that reads a text file and prints its ten most common words.",
        "Write a JavaScript function that checks whether the brackets in a string are balanced.",
        "Write a C function that reverses a singly linked list, with the definition of its nodes.",
        "Write SQL that creates tables of customers and orders, and a query for the five customers who spent the most.",
    ],
    "copy-editing": [
        f"Fix the spelling and grammar of this paragraph. Reply with the corrected text only.\n\n{paragraph}"
        for paragraph in PARAGRAPHS
    ],
}
