// Model-written prose for benchmarks/speculation.py. `typst compile prose.typ` makes prose.pdf.
#set text(lang: "en", size: 10.5pt)
#set page(paper: "a4", margin: 2.2cm, numbering: "1", header: [_Notes from the Valley Water Board_ #h(1fr) Autumn issue])

#page(columns: 2)[
#set par(justify: true)
#set text(hyphenate: true)
= The reservoir's difficult year

The reservoir above the village was finished in 1931, and for ninety years it has filled each winter without anyone's giving it much thought. Last winter it did not. By the first week of April the water stood four metres below the spillway, and the foundations of the old mill, which nobody living had seen, were drying in the sun. Visitors came to photograph them. The engineers found the sight less picturesque, and began to calculate how long the remainder would last.

Their first estimate was a hundred and forty days. It assumed that households would go on using water as they always had, that the two dairies would keep their herds, and that no significant rain would fall before September. Each of these assumptions turned out to be wrong, fortunately in the same direction, and the story of the summer is largely the story of why.

== Finding the leaks

A fifth of the water that leaves the treatment works never reaches a tap. This figure is unremarkable for a network of cast-iron pipes, but in a dry year it is an embarrassment, and the board's officers decided that they could not ask customers for sacrifices until they had made an effort themselves. Three crews worked through the nights of May with listening sticks and acoustic loggers, street by street, when the traffic was quiet and the pressure high.

They found sixty-two leaks. Most were trifling, but one, beneath the forecourt of the railway station, had been pouring into a forgotten culvert for perhaps a decade. Repairing it saved as much water as the whole of the upper village consumes. The foreman, who had walked over the spot every morning of his working life, described the discovery as "thoroughly humiliating" and asked that it be recorded in the minutes.

== What households did

The appeal to the public was deliberately undramatic. There were no fines and no inspectors. Instead the level of the reservoir was chalked each morning on a blackboard outside the post office, beside the level on the same day of an ordinary year. Consumption fell by eleven per cent within a fortnight, and it stayed there even after the novelty had worn off.

Interviews conducted afterwards suggest that few people changed anything fundamental. They took shorter showers, let their lawns turn brown, and waited until the dishwasher was full. Several mentioned that their children had become insufferable on the subject. The schoolteacher, who had arranged a visit to the dam in the spring, accepts responsibility.

== The farms

Agriculture presented a different problem, since a cow cannot be persuaded to drink less. Both dairies, however, were using drinking water to cool their milk and wash their yards. With a modest grant they installed tanks that let the same water do first one job and then the other. The equipment paid for itself before the harvest, and neither farmer intends to go back.

== Next winter

Rain returned on the nineteenth of August, with a thunderstorm that flooded the cricket pavilion. The mill disappeared again in October. It would be comfortable to conclude that the danger has passed, but the hydrologists advise that such winters will become more frequent, and that two in succession would empty the reservoir altogether. The board will therefore consider, at its meeting in January, whether to reopen the borehole at Fallow Bridge.
]

#set text(font: "New Computer Modern", size: 11pt)
= Advice for new allotment holders

Most people who give up an allotment do so in their first July. They clear the whole plot in a burst of enthusiasm at Easter, sow everything at once, go away for two weeks, and return to find the weeds taller than the beans. The committee would rather you cultivated a third of the ground well than all of it badly, and nobody will write you a letter if the rest lies under cardboard until next year.

== Water

There is a standpipe at the end of every second path. The supply is metered, and the bill is divided equally among the tenants, so your neighbours have an interest in your habits. A few rules have proved sufficient:

- Water in the evening, when less is lost to the sun.
- Soak the ground once a week rather than sprinkling it daily, which encourages shallow roots.
- Collect what falls on your shed. A roof of four square metres fills a barrel several times a year.
- Hoses may be used to fill a barrel, but must never be left running unattended.

The taps are turned off from November to March, to protect the pipes from frost. If you notice a damp patch on a path in dry weather, please tell the secretary at once; it is almost certainly a split joint, and it is costing all of us money.

== Soil

The lower plots are heavy clay, and the upper ones are thin and stony. Each half of the membership believes that the other has the advantage. Both kinds of soil are improved by the same treatment, which is as much compost as you can find, spread on the surface in autumn and left for the worms. The riding school delivers manure on the first Saturday of the month. It should be stacked for a year before it goes anywhere near a seedling.

== Fees

Rent is due on the first of October, and depends on the size of the plot.

#table(columns: 4,
[*Plot*], [*Area (square metres)*], [*Rent*], [*Deposit*],
[Quarter], [62], [£18.50], [£20.00],
[Half], [125], [£34.00], [£30.00],
[Full], [250], [£61.75], [£50.00])

The deposit is returned when you leave, provided that the plot is free of glass, carpet and bindweed. In the history of the association this has happened twice.

#pagebreak()
#set text(font: "Libertinus Serif", size: 11.5pt)
#set par(justify: true, first-line-indent: 1.5em, spacing: 0.65em)
= Chapter Four

The ferry was late, as it generally was on market days, and Marta had time to read the letter again. It was written on the back of a seed merchant's invoice, in a hand that sloped more steeply with every line, and it said that the house was hers if she wanted it, that the roof was sound except over the scullery, and that she was on no account to believe anything that the neighbours told her about the well.

She had met her great-uncle only once, at a funeral, when she was nine. He had worn a yellow waistcoat and had explained to her, during the sermon, the difference between a raven and a crow. Afterwards her mother had said that he was not a person to be encouraged. That was the whole of their acquaintance, and it seemed an insufficient reason for leaving anybody a house.

"You'll be for the island," said the man beside her on the bench. He had a crate of pullets between his feet, and he had been studying her luggage for some time.

She admitted that she was.

"Then you'll want to sit on the left going out. It looks the wetter side, but it isn't." He considered the matter further. "And you'll be the niece."

It was her first experience of the efficiency with which information travelled in those parts, and she found it less disagreeable than she would have expected. In the city she had lived for six years across a landing from a woman whose name she had learned from a misdelivered parcel. Here, it appeared, she was already a settled fact, with a history and probably a character, and all that remained was to find out what they were.

The boat came round the headland at twenty past three, low in the water and trailing gulls. There followed a long interval in which sheep were persuaded off it and a piano was persuaded on. Marta carried her own cases down the slip, took a seat on the left, and was drenched before they had cleared the harbour wall.

"It's the wind," said the man with the pullets, who was perfectly dry. "It's generally the other way."

She saw the house an hour before she reached it. It stood by itself on the northern shoulder of the island, square and whitewashed, with one chimney at either end like the handles of a tureen. No tree grew within half a mile. As the ferry laboured across the sound the afternoon light moved over the hill, and for a moment every window flashed at once, so that the place seemed to be full of people who had lit the lamps and were waiting for her to come in.
